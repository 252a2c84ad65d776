include: [../steer_flores_sw_prompted.yaml, _translate_yaml]
task: steer_translate_sw_prompted
