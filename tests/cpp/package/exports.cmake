# Fails unless LIBRARY exports the functions that HEADER declares, and nothing else.
file(STRINGS ${HEADER} declarations REGEX "^ONCHIP_API ")
string(REGEX MATCHALL "onchip_[a-z_0-9]+\\(" declared "${declarations}")
list(TRANSFORM declared REPLACE "\\(" "")
list(SORT declared)

execute_process(COMMAND ${NM} --dynamic --defined-only ${LIBRARY} OUTPUT_VARIABLE table COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[^ \n]+\n" exported "${table}")
list(TRANSFORM exported STRIP)
list(SORT exported)

if(NOT declared OR NOT declared STREQUAL exported)
  message(FATAL_ERROR "declared: ${declared}\nexported: ${exported}")
endif()
