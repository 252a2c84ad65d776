include: [../steer_flores_en.yaml, _translate_yaml]
task: steer_translate_en
