add_unit_test(protocol_schema LINK mu_proto)
target_compile_definitions(test_protocol_schema PRIVATE
  PROTOCOL_SCHEMA="${PROJECT_SOURCE_DIR}/proto/protocol.schema.json")
