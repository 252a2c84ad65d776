include: [../steer_flores_de.yaml, _translate_yaml]
task: steer_translate_de
