include: [../steer_flores_zh.yaml, _translate_yaml]
task: steer_translate_zh
