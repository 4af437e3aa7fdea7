//go:build linux && cgo

package verbs

// #include "shim.h"
import "C"

import (
	"errors"
	"runtime"
	"syscall"
	"unsafe"
)

// A cmFile is an open /dev/infiniband/rdma_cm, and the threads that may use it. crew.c
// says why not all may.
type cmFile struct {
	channel *C.struct_rdma_event_channel
	events  *eventSource
	crew    *C.struct_vl_crew // It is nil while every thread shares the opener's credentials.
}

// A cmCall is a call of librdmacm. shim.h says which fields each one reads.
type cmCall = C.struct_vl_cm_call

// errStale says that the process has changed its credentials since the file was opened.
var errStale = errors.New("the rdma_cm file has other credentials")

// openCMFile also initialises librdmacm, the first time.
func openCMFile() (*cmFile, error) {
	scanning.Lock()
	defer scanning.Unlock()
	if err := shortage(workingDescriptors); err != nil {
		return nil, err
	}
	channel, errno := C.vl_create_event_channel()
	if channel == nil {
		return nil, blameShortage(failure(errno))
	}
	return (&cmFile{channel: channel}).watched()
}

// openCrewedCMFile opens a file with the credentials that the process has now.
func openCrewedCMFile() (*cmFile, error) {
	f := &cmFile{crew: C.vl_new_crew()}
	if f.crew == nil {
		return nil, syscall.ENOMEM
	}
	call := cmCall{op: C.VL_OPEN_CHANNEL}
	if err := shimError(C.vl_call_cm(f.crew, &call)); err != nil {
		f.close()
		return nil, blameShortage(err)
	}
	f.channel = call.channel
	return f.watched()
}

// watched returns f with its source of events, or closes it.
func (f *cmFile) watched() (_ *cmFile, err error) {
	f.events, err = newEventSource(int(f.channel.fd), "rdma_cm events")
	if err != nil {
		f.close()
		return nil, err
	}
	return f, nil
}

func (f *cmFile) close() {
	if f.events != nil {
		f.events.close()
	}
	if f.channel != nil {
		C.rdma_destroy_event_channel(f.channel)
	}
	if f.crew != nil {
		C.vl_dismiss_crew(f.crew)
	}
}

// call makes the call on a thread that may. It fails with errStale if there is none.
func (f *cmFile) call(call *cmCall) error {
	var pins runtime.Pinner
	defer pins.Unpin()
	for _, p := range [...]unsafe.Pointer{call.data, call.source, unsafe.Pointer(call.thread)} {
		if p != nil {
			pins.Pin(p)
		}
	}
	if call.op == C.VL_BIND || call.op == C.VL_NEXT_EVENT {
		mayCloseContexts.RLock()
		defer mayCloseContexts.RUnlock()
	}
	call.channel = f.channel
	err := shimError(C.vl_call_cm(f.crew, call))
	if !errors.Is(err, syscall.EACCES) {
		return err
	}
	// Binding a privileged port gives EACCES too. The check may run on another thread,
	// so it is not trusted to clear any other call.
	if call.op == C.VL_BIND && f.call(&cmCall{op: C.VL_CHECK_ACCESS}) == nil {
		return err
	}
	return errStale
}
