include: _flores_yaml
task: steer_flores_zh
dataset_kwargs: {language: zh, name: Chinese}
