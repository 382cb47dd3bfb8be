"""The local engine and its loaded model."""
