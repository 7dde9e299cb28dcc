"""What torch does, by topic, beyond what the generated tables say."""
