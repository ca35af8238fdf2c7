# Fails if OBJECT defines code outside onchip::cpu::NAMESPACE: the linker could give that copy, with its wide
# instructions, to a caller on a processor that lacks them.
execute_process(COMMAND ${NM} --defined-only --extern-only ${OBJECT} OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " [TW] [^\n]+" functions "${listing}")
if(NOT functions)
  message(FATAL_ERROR "${OBJECT} defines no functions")
endif()
list(FILTER functions EXCLUDE REGEX "6onchip3cpu[0-9]+${NAMESPACE}|__clang_call_terminate")
if(functions)
  message(FATAL_ERROR "Code for ${NAMESPACE} under shared names: ${functions}")
endif()
