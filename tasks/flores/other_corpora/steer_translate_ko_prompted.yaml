include: [../steer_flores_ko_prompted.yaml, _translate_yaml]
task: steer_translate_ko_prompted
