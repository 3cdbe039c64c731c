# Instruments everything for the sanitizers in SHARDWISE_SANITIZE. A finding ends the program.
if(SHARDWISE_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -g1 -fno-omit-frame-pointer")
  add_compile_options(-fsanitize=${SHARDWISE_SANITIZE} -fno-sanitize-recover=all)
  add_compile_options($<$<CXX_COMPILER_ID:Clang>:-Wno-pass-failed>)  # checks stop vectorising
  add_link_options(-fsanitize=${SHARDWISE_SANITIZE})
  # Debian's oneDNN uses GNU's OpenMP. LLVM's would take its place, and ThreadSanitizer cannot
  # follow the locks in that.
  set_target_properties(OpenMP::OpenMP_CXX PROPERTIES INTERFACE_LINK_LIBRARIES gomp)
endif()

# Lets libFuzzer see which branches of these layers an input takes.
function(guide_fuzzers_by)
  if(SHARDWISE_SANITIZE MATCHES "address" AND CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
    foreach(layer IN LISTS ARGN)
      target_compile_options(${layer} PRIVATE -fsanitize=fuzzer-no-link)
    endforeach()
  endif()
endfunction()
