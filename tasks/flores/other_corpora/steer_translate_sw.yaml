include: [../steer_flores_sw.yaml, _translate_yaml]
task: steer_translate_sw
