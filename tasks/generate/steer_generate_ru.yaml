include: _generate_yaml
task: steer_generate_ru
dataset_kwargs: {language: ru}
