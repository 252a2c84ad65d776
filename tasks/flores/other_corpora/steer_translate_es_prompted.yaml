include: [../steer_flores_es_prompted.yaml, _translate_yaml]
task: steer_translate_es_prompted
