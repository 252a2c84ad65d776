include: [../steer_flores_it.yaml, _translate_yaml]
task: steer_translate_it
