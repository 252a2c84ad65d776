include: [../steer_flores_hi_prompted.yaml, _translate_yaml]
task: steer_translate_hi_prompted
