include: [../steer_flores_nl_prompted.yaml, _translate_yaml]
task: steer_translate_nl_prompted
