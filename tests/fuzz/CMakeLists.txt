# A libFuzzer program for each parser. Other builds only tell clang-tidy how to read them.
guide_fuzzers_by(
  mesh_layer ir_layer solver_layer pjrt_layer tensor_layer importers_layer formats_layer)
file(GLOB targets CONFIGURE_DEPENDS *_fuzzer.cpp)
add_library(fuzz_support STATIC EXCLUDE_FROM_ALL support.cpp)
target_link_libraries(fuzz_support PUBLIC formats_layer importers_layer)
add_custom_target(fuzzers)
foreach(source IN LISTS targets)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} EXCLUDE_FROM_ALL ${source})
  target_link_libraries(${name} PRIVATE fuzz_support)
  target_link_options(${name} PRIVATE -fsanitize=fuzzer)
  add_dependencies(fuzzers ${name})
endforeach()
