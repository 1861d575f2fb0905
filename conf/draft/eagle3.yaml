method: eagle3
