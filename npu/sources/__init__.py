"""Where models come from: files, the Hugging Face Hub, HTTPS and S3."""
