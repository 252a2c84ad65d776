include: [../steer_flores_pt.yaml, _translate_yaml]
task: steer_translate_pt
