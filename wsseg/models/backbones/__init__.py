"""The networks that turn images into features. Each is a `wsseg.models.features.Backbone`."""
