include: [../steer_flores_nl.yaml, _translate_yaml]
task: steer_translate_nl
