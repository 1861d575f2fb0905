method: dspark
