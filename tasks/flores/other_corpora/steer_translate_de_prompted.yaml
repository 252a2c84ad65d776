include: [../steer_flores_de_prompted.yaml, _translate_yaml]
task: steer_translate_de_prompted
