include: [../steer_flores_it_prompted.yaml, _translate_yaml]
task: steer_translate_it_prompted
