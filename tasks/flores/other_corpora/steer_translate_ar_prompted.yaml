include: [../steer_flores_ar_prompted.yaml, _translate_yaml]
task: steer_translate_ar_prompted
