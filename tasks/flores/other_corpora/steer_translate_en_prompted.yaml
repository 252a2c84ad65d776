include: [../steer_flores_en_prompted.yaml, _translate_yaml]
task: steer_translate_en_prompted
