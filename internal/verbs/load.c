//go:build linux && cgo

#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>

#include "shim.h"

struct vl_symbols vl_symbols;

static void *find(void *handle, const char *name, const char *version)
{
#ifdef __GLIBC__
	return dlvsym(handle, name, version);
#else
	// Without dlvsym there is only the default version, which is the one wanted.
	(void)version;
	return dlsym(handle, name);
#endif
}

static bool fail(void *handle, char *detail, size_t size)
{
	const char *reason = dlerror();
	snprintf(detail, size, "%s", reason ? reason : "a symbol is null");
	if (handle)
		dlclose(handle);
	return false;
}

#define MISSING(version, result, name, params, args) || !find(handle, #name, version)
#define STORE(version, result, name, params, args) vl_symbols.name = find(handle, #name, version);

bool vl_load_verbs(const char *library, char *detail, size_t size)
{
	void *handle = dlopen(library, RTLD_NOW);
	if (!handle VERBS_SYMBOLS(MISSING))
		return fail(handle, detail, size);
	VERBS_SYMBOLS(STORE)
	OPTIONAL_VERBS_SYMBOLS(STORE)
	return true;
}

bool vl_load_provider(const char *library, char *detail, size_t size)
{
	return dlopen(library, RTLD_NOW) || fail(NULL, detail, size);
}

// The first object is the program, which names a dynamic loader unless it is static.
static int lacks_loader(struct dl_phdr_info *program, size_t size, void *lacks)
{
	(void)size;
	for (int i = 0; i < program->dlpi_phnum; i++)
		if (program->dlpi_phdr[i].p_type == PT_INTERP)
			*(bool *)lacks = false;
	return 1;
}

bool vl_is_static(void)
{
	bool lacks = true;
	dl_iterate_phdr(lacks_loader, &lacks);
	return lacks;
}

const char *vl_verbs_path(void)
{
	Dl_info info;
	return dladdr(vl_symbols.ibv_get_device_list, &info) ? info.dli_fname : "";
}

bool vl_load_cm(const char *library, char *detail, size_t size)
{
	void *handle = dlopen(library, RTLD_NOW);
	if (!handle CM_SYMBOLS(MISSING))
		return fail(handle, detail, size);
	CM_SYMBOLS(STORE)
	return true;
}
