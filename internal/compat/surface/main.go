// Command surface prints what a build of verbline promises and apidiff cannot see,
// one fact on each line. A later build must print every line that a release does.
package main

import (
	"fmt"
	"log"
	"reflect"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/verbline/verbline/bench"
	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/doctor"
	"github.com/verbline/verbline/metrics"
	"github.com/verbline/verbline/rdma"
)

func main() {
	if err := printMetrics(); err != nil {
		log.Fatal(err)
	}
	printJSONFields("bench", reflect.TypeFor[bench.Row]())
	printJSONFields("doctor", reflect.TypeFor[doctor.Report]())
	printWorkRequestTypes()
}

// printMetrics prints every series of an idle Transport, with its type and labels.
func printMetrics() error {
	transport, err := conn.NewTransport(conn.Config{Mode: conn.TCPOnly})
	if err != nil {
		return err
	}
	defer transport.Close()
	registry := prometheus.NewPedanticRegistry()
	if err := registry.Register(metrics.NewCollector(transport)); err != nil {
		return err
	}
	families, err := registry.Gather()
	if err != nil {
		return err
	}
	for _, family := range families {
		for _, series := range family.GetMetric() {
			var labels []string
			for _, label := range series.GetLabel() {
				labels = append(labels, label.GetName()+"="+label.GetValue())
			}
			fmt.Printf("metric %s{%s} %s\n", family.GetName(), strings.Join(labels, ","), family.GetType())
		}
	}
	return nil
}

// printJSONFields prints the path and kind of each JSON field. It reads the struct
// tags, because no single run prints all the optional fields.
func printJSONFields(path string, t reflect.Type) {
	switch t.Kind() {
	case reflect.Slice:
		printJSONFields(path+"[]", t.Elem())
	case reflect.Struct:
		for _, field := range reflect.VisibleFields(t) {
			if field.IsExported() && !field.Anonymous {
				name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
				printJSONFields(path+"."+name, field.Type)
			}
		}
	default:
		fmt.Printf("json %s %s\n", path, t.Kind())
	}
}

// printWorkRequestTypes covers the names that release 1 declares as aliases of
// internal types. apidiff compares those by name, and never looks inside them.
func printWorkRequestTypes() {
	printMembers("rdma.Send", reflect.TypeFor[rdma.Send]())
	printMembers("rdma.Recv", reflect.TypeFor[rdma.Recv]())
	printMembers("rdma.Completion", reflect.TypeFor[rdma.Completion]())
	printMembers("rdma.Caps", reflect.TypeFor[rdma.Caps]())

	// Going through a Send shows that each constant still fits its field.
	for name, send := range map[string]rdma.Send{
		"OpSend": {Op: rdma.OpSend}, "OpWrite": {Op: rdma.OpWrite}, "OpRead": {Op: rdma.OpRead},
		"Signalled": {Flags: rdma.Signalled}, "Inline": {Flags: rdma.Inline},
	} {
		fmt.Printf("constant rdma.%s op=%d flags=%d\n", name, send.Op, send.Flags)
	}
}

// printMembers prints the kind, methods and exported fields of a type, at any depth.
func printMembers(path string, t reflect.Type) {
	fmt.Printf("member %s %s\n", path, t.Kind())
	for i := range t.NumMethod() {
		fmt.Printf("member %s.%s %s\n", path, t.Method(i).Name, reflect.Zero(t).Method(i).Type())
	}
	if t.Kind() != reflect.Struct {
		return
	}
	for _, field := range reflect.VisibleFields(t) {
		if field.IsExported() {
			printMembers(path+"."+field.Name, field.Type)
		}
	}
}
