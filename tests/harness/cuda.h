/* Calls into the CUDA driver, with no CUDA header or toolkit. */
#pragma once

#include "harness.h"

/* NULL if the driver has no such function. */
void *cuda_symbol(const char *name);
/* The call must succeed. Its arguments are all integers or pointers. */
#define CUDA(name, ...)                                                                                      \
	check_equal(__FILE__, __LINE__, #name, ((int (*)())cuda_symbol(#name))(__VA_ARGS__), 0)
/* Makes the first GPU's primary context current, and leaves none current. */
void cuda_enter(void);
void cuda_leave(void);
