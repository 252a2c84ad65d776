include: [../steer_flores_pt_prompted.yaml, _translate_yaml]
task: steer_translate_pt_prompted
