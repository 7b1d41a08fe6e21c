<?xml version="1.0" encoding="UTF-8"?>
<!-- MongoDB's own connector, for `make test-cdc`. It needs an older driver than Debezium's. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>weir</groupId>
  <artifactId>mongo-kafka</artifactId>
  <version>0</version>
  <packaging>pom</packaging>
  <dependencies>
    <dependency>
      <groupId>org.mongodb.kafka</groupId>
      <artifactId>mongo-kafka-connect</artifactId>
      <version>2.0.1</version>
    </dependency>
  </dependencies>
</project>
