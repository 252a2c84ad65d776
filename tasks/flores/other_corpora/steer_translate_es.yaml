include: [../steer_flores_es.yaml, _translate_yaml]
task: steer_translate_es
