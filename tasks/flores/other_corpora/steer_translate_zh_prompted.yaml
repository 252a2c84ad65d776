include: [../steer_flores_zh_prompted.yaml, _translate_yaml]
task: steer_translate_zh_prompted
