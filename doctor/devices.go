package doctor

import (
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/verbline/verbline/internal/ports"
	"github.com/verbline/verbline/internal/verbs"
)

const (
	sysDevices = "sys/class/infiniband"
	sysVerbs   = "sys/class/infiniband_verbs"
	sysCM      = "sys/class/misc/rdma_cm"
	devFiles   = "/dev/infiniband/"
)

// survey makes the checks that send nothing, and returns the ports that passed.
// It goes on after a failure wherever the next answer would still be true.
func (e *exam) survey() []port {
	driver, hasCM := e.libraries()
	if e.os != "linux" {
		return nil
	}
	devices := e.devices(driver)
	if len(devices) > 0 {
		devices = e.permissions(devices)
		hasCM = e.deviceFile("rdma_cm", e.exists(sysCM), "rdma_ucm") && hasCM
	}
	if driver == nil {
		return nil
	}
	usable := e.addresses(e.ports(e.providers(driver, devices)), hasCM)
	e.mtus(usable)
	e.memory(driver.Memory(), usable)
	return usable
}

// libraries checks that both libraries load. The driver is nil without libibverbs,
// and hasCM is false without librdmacm.
func (e *exam) libraries() (_ verbs.Driver, hasCM bool) {
	driver, err := e.load()
	switch {
	case e.os != "linux":
		e.fail(checkLibraries, "", notLinux(), "RDMA needs Linux, and this is "+e.os)
		return nil, false
	case errors.Is(err, errors.ErrUnsupported):
		e.fail(checkLibraries, "", noCgo(), "RDMA needs cgo, and this program was built without it")
		return nil, false
	case errors.Is(err, verbs.ErrStatic):
		e.fail(checkLibraries, "", staticLink(), err.Error())
		return nil, false
	case err != nil:
		e.fail(checkLibraries, "", noLibrary(), err.Error())
		return nil, false
	}
	// OpenCM's other errors have causes that the later checks find.
	cm, err := driver.OpenCM()
	if errors.As(err, new(*verbs.LoadError)) {
		e.fail(checkLibraries, "", noLibrary(), err.Error())
		return driver, false
	}
	if err == nil {
		_ = cm.Close()
	}
	e.pass(checkLibraries, "", "libibverbs and librdmacm are loaded")
	return driver, true
}

// devices returns the devices to check. It asks the kernel, since libibverbs leaves
// out those that it cannot use.
func (e *exam) devices(driver verbs.Driver) []string {
	names := e.list(sysDevices)
	if len(names) == 0 && driver != nil {
		names, _ = driver.Devices() // A sandbox may hide /sys.
	}
	all := strings.Join(names, ", ")
	wanted := e.wanted()
	switch {
	case len(names) == 0:
		e.fail(checkDevices, "", noDevice(e.someInterface()), "the kernel has no RDMA device")
		return nil
	case len(wanted) == 0:
		e.pass(checkDevices, "", "the kernel has %s", all)
		return names
	}
	var chosen []string
	for _, id := range wanted {
		switch i := slices.IndexFunc(names, func(name string) bool { return strings.EqualFold(name, id.Device) }); {
		case i < 0:
			e.fail(checkDevices, id.Device, wrongDevice(), "there is no such device; the kernel has "+all)
		case !slices.Contains(chosen, names[i]):
			e.pass(checkDevices, names[i], "chosen from %s", all)
			chosen = append(chosen, names[i])
		}
	}
	return chosen
}

// wanted lists what the selector's Device names. A lone port is in its Port instead.
func (e *exam) wanted() ports.List {
	list, _ := ports.ParseList(e.selector.Device) // The settings have been checked.
	return list
}

// permissions returns the devices whose files this process can open.
func (e *exam) permissions(devices []string) (open []string) {
	if !e.exists(sysDevices) {
		return devices // Without /sys, nothing says which file belongs to which device.
	}
	files := map[string]string{}
	for _, file := range e.list(sysVerbs) {
		files[e.read(sysVerbs, file, "ibdev")] = file
	}
	for _, device := range devices {
		if files[device] == "" {
			e.fail(checkPermissions, device, noModule("ib_uverbs"), "the kernel offers no device file for it")
		} else if e.deviceFile(files[device], true, "ib_uverbs") {
			open = append(open, device)
		}
	}
	return open
}

// deviceFile checks a file that the given module makes, and that the kernel may
// or may not have offered.
func (e *exam) deviceFile(name string, offered bool, module string) bool {
	file := devFiles + name
	err := e.access(file)
	switch {
	case err == nil:
		e.pass(checkPermissions, file, "can be read and written")
	case errors.Is(err, fs.ErrPermission):
		e.fail(checkPermissions, file, noPermission(), fmt.Sprintf("this process may not open it: %v", errors.Unwrap(err)))
	case !offered:
		e.fail(checkPermissions, file, noModule(module), "the kernel does not offer it")
	default:
		e.fail(checkPermissions, file, noDeviceFile(), fmt.Sprintf("the kernel offers it, but it cannot be opened here: %v", errors.Unwrap(err)))
	}
	return err == nil
}

// providers returns the devices that libibverbs knows how to drive.
func (e *exam) providers(driver verbs.Driver, devices []string) (driven []string) {
	if len(devices) == 0 {
		return nil
	}
	listed, err := driver.Devices()
	if err != nil {
		e.fail(checkProviders, "", deviceFailed(), fmt.Sprintf("libibverbs cannot list devices: %v", err))
		return nil
	}
	for _, device := range devices {
		if slices.Contains(listed, device) {
			e.pass(checkProviders, device, "libibverbs has its provider")
			driven = append(driven, device)
		} else {
			e.fail(checkProviders, device, noProvider(), "the kernel has this device, but libibverbs has no provider for it")
		}
	}
	return driven
}

// someInterface names an Ethernet interface that could carry soft-RoCE.
func (m machine) someInterface() string {
	const dir, ethernet = "sys/class/net", "1"
	for _, name := range m.list(dir) {
		if m.read(dir, name, "type") == ethernet && m.read(dir, name, "carrier") == "1" {
			return name
		}
	}
	return unknownInterface
}

// list and read give nothing for what cannot be read: /sys varies with the kernel.
func (m machine) list(dir ...string) (names []string) {
	entries, _ := fs.ReadDir(m.root, path.Join(dir...))
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

func (m machine) read(file ...string) string {
	data, _ := fs.ReadFile(m.root, path.Join(file...))
	return strings.TrimSpace(string(data))
}

func (m machine) exists(file string) bool {
	_, err := fs.Stat(m.root, file)
	return err == nil
}
