find_package(GTest REQUIRED)

# One program per layer, from the folder of that name. It links that layer and those under it.
get_property(layers GLOBAL PROPERTY SHARDWISE_LAYERS)
foreach(layer IN LISTS layers)
  string(REPLACE "_layer" "" name ${layer})
  file(GLOB sources CONFIGURE_DEPENDS ${name}/*.cpp)
  if(sources)
    add_executable(${name}_test ${sources})
    target_link_libraries(${name}_test PRIVATE ${layer} GTest::gtest_main GTest::gmock)
    precompile_common_headers(${name}_test <gmock/gmock.h>)
    # Optimizing the assertions takes far longer than running them. Only the kernels' tests have
    # loops of their own that need it.
    if(NOT name STREQUAL cpu)
      target_compile_options(${name}_test PRIVATE -O0)
    endif()
    add_test(NAME ${name} COMMAND ${name}_test --gtest_brief=1)
  endif()
endforeach()

add_library(graph_text STATIC support/graph_text.cpp)
target_include_directories(graph_text PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(graph_text PUBLIC ir_layer)
target_link_libraries(ir_test PRIVATE graph_text)
target_link_libraries(compiler_test PRIVATE graph_text)
target_link_libraries(program_test PRIVATE graph_text)

# The kernels' tests take each of Highway's targets, in turn or by lot, but oneDNN picks its
# instructions once in a process. SSE4.1 is its baseline.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  foreach(isa AVX2 SSE41)
    add_test(NAME cpu_${isa} COMMAND cpu_test --gtest_brief=1 --gtest_filter=Attention.*:Conv.*:Dot.*)
    set_tests_properties(cpu_${isa} PROPERTIES ENVIRONMENT ONEDNN_MAX_CPU_ISA=${isa})
  endforeach()
endif()
