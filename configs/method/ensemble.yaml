name: ensemble
