class Layer:
    def __init__(self, training=True):
        self.training = training


class Attention(Layer):
    def forward(self, batch):
        pass


class LayerNorm(Layer):
    def forward(self, batch):
        pass
