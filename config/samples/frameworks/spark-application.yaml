# Needs `volcano` in OARLOCK_SCHEDULER_NAMES. The driver starts only when its executors will fit, and their room is held.
apiVersion: sparkoperator.k8s.io/v1beta2
kind: SparkApplication
metadata: {name: pi}
spec:
  type: Scala
  mode: cluster
  image: spark:3.5.5
  sparkVersion: 3.5.5
  mainClass: org.apache.spark.examples.SparkPi
  mainApplicationFile: local:///opt/spark/examples/jars/spark-examples_2.12-3.5.5.jar
  batchScheduler: volcano
  batchSchedulerOptions:
    # The sum for all five pods. The Spark operator's own sum leaves out GPUs, and misreads memory such as 1g.
    resources: {cpu: "5", memory: 7040Mi, nvidia.com/gpu: "4"}
  driver: {cores: 1, memory: 1g, serviceAccount: spark-operator-spark}
  executor:
    instances: 4
    cores: 1
    memory: 1g
    gpu: {name: nvidia.com/gpu, quantity: 1}
