include: [../steer_flores_ar.yaml, _translate_yaml]
task: steer_translate_ar
