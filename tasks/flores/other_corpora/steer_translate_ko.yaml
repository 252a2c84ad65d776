include: [../steer_flores_ko.yaml, _translate_yaml]
task: steer_translate_ko
