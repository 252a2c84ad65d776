include: [../steer_flores_fr_prompted.yaml, _translate_yaml]
task: steer_translate_fr_prompted
