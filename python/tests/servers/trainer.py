"""Changes a worker's weights in memory, as a trainer does between a pause and a resume."""


class Extension:
    def train(self):
        self.get_model().model.layers[0].input_layernorm.weight.data.mul_(2)
