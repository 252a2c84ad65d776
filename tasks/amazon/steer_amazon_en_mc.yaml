include: _amazon_mc_yaml
task: steer_amazon_en_mc
dataset_kwargs: {data_set: amazon, language: en}
