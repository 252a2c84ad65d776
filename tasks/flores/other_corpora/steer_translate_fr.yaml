include: [../steer_flores_fr.yaml, _translate_yaml]
task: steer_translate_fr
