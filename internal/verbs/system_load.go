//go:build linux && cgo

package verbs

/*
#include <stdlib.h>
#include "shim.h"
*/
import "C"

import (
	"cmp"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"
)

// missingFor is how long a library that is not there is not looked for again.
const missingFor = time.Second

// A library is loaded on first use. A failure is not kept for long.
type library struct {
	name string
	open func(name, detail *C.char, size C.size_t) C.bool

	loaded atomic.Bool

	mu      sync.Mutex
	missing error
	tried   time.Time
}

func (l *library) load() error {
	if l.loaded.Load() {
		return nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case l.loaded.Load():
		return nil
	case l.missing != nil && time.Since(l.tried) < missingFor:
		return l.missing
	}
	err := l.tryLoad()
	if !IsShortage(err) {
		l.missing, l.tried = err, time.Now()
	}
	l.loaded.Store(err == nil)
	return err
}

// tryLoad fails with a [*LoadError], or with the errno of a shortage.
func (l *library) tryLoad() error {
	if err := shortage(workingDescriptors); err != nil {
		return err
	}
	name := C.CString(l.name)
	defer C.free(unsafe.Pointer(name))
	var detail [512]C.char
	ok := l.open(name, &detail[0], C.size_t(len(detail)))
	if ok {
		return nil
	}
	text := C.GoString(&detail[0])
	return cmp.Or(loaderShortage(text), blameShortage(&LoadError{Library: l.name, Detail: text}))
}

// loaderShortage finds a shortage in the dynamic loader's message, since it sets no errno.
func loaderShortage(message string) error {
	message = strings.ToLower(message)
	for _, errno := range []syscall.Errno{syscall.ENFILE, syscall.EMFILE, syscall.ENOMEM} {
		if strings.Contains(message, errno.Error()) {
			return errno
		}
	}
	for _, words := range []string{"out of memory", "failed to map segment", "cannot map zero-fill"} {
		if strings.Contains(message, words) {
			return syscall.ENOMEM
		}
	}
	return nil
}

func openVerbs(name, detail *C.char, size C.size_t) C.bool {
	return C.vl_load_verbs(name, detail, size)
}
func openRDMACM(name, detail *C.char, size C.size_t) C.bool { return C.vl_load_cm(name, detail, size) }

func openProvider(name, detail *C.char, size C.size_t) C.bool {
	return C.vl_load_provider(name, detail, size)
}

const providerConfigDir = "/etc/libibverbs.d"

// loadProviders loads the providers that libibverbs is configured with. libibverbs
// tries that only once, and another thread may take the last descriptor just then. A
// provider registers itself when it is loaded, by whomever. Only a shortage is an error.
func loadProviders() error {
	configs, err := os.ReadDir(providerConfigDir)
	if IsShortage(err) {
		return bareErrno(err)
	}
	dir := filepath.Join(filepath.Dir(C.GoString(C.vl_verbs_path())), "libibverbs")
	files, err := os.ReadDir(dir)
	if IsShortage(err) {
		return bareErrno(err)
	}
	for _, config := range configs {
		text, err := os.ReadFile(filepath.Join(providerConfigDir, config.Name()))
		if IsShortage(err) {
			return bareErrno(err)
		}
		prefix := "lib" + field(string(text), "driver ") + "-rdmav"
		for _, file := range files {
			if !strings.HasPrefix(file.Name(), prefix) {
				continue
			}
			provider := library{name: filepath.Join(dir, file.Name()), open: openProvider}
			if err := provider.tryLoad(); IsShortage(err) {
				return err
			}
		}
	}
	return nil
}
