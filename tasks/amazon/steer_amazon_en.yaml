include: _amazon_yaml
task: steer_amazon_en
dataset_kwargs: {data_set: amazon, language: en}
