include: [../steer_flores_ja.yaml, _translate_yaml]
task: steer_translate_ja
