include: [../steer_flores_ja_prompted.yaml, _translate_yaml]
task: steer_translate_ja_prompted
