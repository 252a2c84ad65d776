include: [../steer_flores_ru_prompted.yaml, _translate_yaml]
task: steer_translate_ru_prompted
