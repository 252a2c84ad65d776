include: [../steer_flores_ru.yaml, _translate_yaml]
task: steer_translate_ru
