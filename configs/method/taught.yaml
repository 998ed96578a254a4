name: taught
