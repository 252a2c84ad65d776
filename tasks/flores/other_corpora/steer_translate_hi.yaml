include: [../steer_flores_hi.yaml, _translate_yaml]
task: steer_translate_hi
