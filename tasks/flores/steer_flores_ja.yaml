include: _flores_yaml
task: steer_flores_ja
dataset_kwargs: {language: ja, name: Japanese}
